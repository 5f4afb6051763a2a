"""The HTML report. Each module gathers one section from the catalog, and the template of its name draws it."""
