"""Text for a terminal."""


def printable(text: object) -> str:
    """Replaces each control character with "?", so that a user's file or class name cannot send escape codes."""
    return "".join(character if character.isprintable() else "?" for character in str(text))
