"""Makes users' text safe to print."""


def printable(text: str) -> str:
    """Escapes control and text-direction characters, which a terminal would otherwise obey."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def quote(text: str) -> str:
    return '"' + printable(text.replace("\\", "\\\\")).replace('"', '\\"') + '"'
