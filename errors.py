"""The one kind of error that is the user's to mend. Any other ValueError is a bug of ours."""


class Mistake(ValueError):
    """A wrong flag or file. The message names the cause and the cure."""
