"""The one exception that reaches users as a message and not as a traceback."""


class UserError(Exception):
    """Something that the user can put right: `cause` says what happened, `fix` what to do."""

    def __init__(self, cause: str, fix: str = "") -> None:
        super().__init__(cause, fix)
        self.cause = cause
        self.fix = fix

    def __str__(self) -> str:
        return f"{self.cause}\n  fix: {self.fix}" if self.fix else self.cause
