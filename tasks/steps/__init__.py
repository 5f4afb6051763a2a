"""The steps: the versioned, cached functions that flows compose.

A cached command needs their keys and nothing else, so these modules import numpy, pyarrow and torch only inside the
functions that compute.
"""
