"""Reading what a result prints."""


def unwrapped(result):
    """On one line, so that a phrase is found wherever the lines break."""
    return " ".join(str(result).split())
