"""Dates as text."""

import re
import sys
from datetime import datetime


def now(form: str) -> str:
    """Chat templates are written for Linux, whose %-d, a day without a leading zero, is %#d on Windows."""
    if sys.platform == "win32":
        form = re.sub("%(%|-)", lambda found: found[0].replace("-", "#"), form)
    return datetime.now().strftime(form)
