"""The headings under which `--help` lists options."""

from enum import Enum


class Heading(Enum):
    """In the order in which they are printed. A command moves the options that most people need up to MAIN."""

    MAIN = "Main options"
    SIZE = "Quantizing to a size"
    QUANTIZER = "The quantizer"
    SET = "The calibration set"
    SELECTION = "Which rows to keep"
    EXAMPLES = "Fine-tuning data"
    LIMITS = "Limits (the exit status is 3 if one is not met)"
    RESULTS = "Results"
    WINDOWS = "Windows"
    TOKENS = "Tokens"
    READING = "Reading data"
    SCORING = "Scoring"
    HARDWARE = "Hardware"
    CACHE = "The cache"
    PERMISSIONS = "Permissions"
    OUTPUT = "Output"
