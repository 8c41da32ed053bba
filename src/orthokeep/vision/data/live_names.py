"""How a camera or a stream is named. Telling one needs no video library."""

import os
import re


def is_live(source: object) -> bool:
    """Whether it is a camera's number or a URL. A file or a folder of that name comes first."""
    if isinstance(source, str) and not os.path.exists(source):  # noqa: PTH110  (never raises)
        return bool(re.match(r"\d+$|[a-zA-Z][\w+.-]+://", source))
    return isinstance(source, int)


def shown_name(source: str | int) -> str:
    """Without the password or the query, which may hold a key."""
    if str(source).isdigit():
        return f"camera {source}"
    return re.sub(r"(?<=://).*@|\?.*", "", str(source))
