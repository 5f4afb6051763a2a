"""The one reading layer: every command gets its documents from here."""
