"""Other libraries' errors, cut short enough for one line of the log."""


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
