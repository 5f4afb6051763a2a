"""Users' text on its way to a terminal."""

import re

CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")


def visible(text: object, *, keep: str = "") -> str:
    """Text with its control characters spelled out, so that a corpus or a name cannot steer the terminal."""
    return CONTROL.sub(lambda one: one[0] if one[0] in keep else one[0].encode("unicode_escape").decode(), str(text))
