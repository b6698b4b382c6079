"""Finding the user's own code among the frames of a stack."""

import os
import sys
import traceback
from types import FrameType

import torch

_FZERO = os.path.dirname(os.path.dirname(__file__)) + os.sep
_LIBRARIES = (_FZERO, os.path.dirname(torch.__file__) + os.sep, "<frozen")
_SKIPPED_MODULES = ("contextlib", "multiprocessing.connection")


def call_site(frame: FrameType | None = None) -> str:
    """The innermost line of the user's own code, on this thread or from `frame` outwards."""
    frame = frame or sys._getframe()
    while frame is not None:
        module = frame.f_globals.get("__name__")
        if module == "fzero.runtime.local.worker":  # what lies beyond it is the fork server
            break
        if not frame.f_code.co_filename.startswith(_LIBRARIES) and module not in _SKIPPED_MODULES:
            return f"{frame.f_code.co_filename}:{frame.f_lineno}"
        frame = frame.f_back
    return ""


def users_traceback(error: BaseException) -> str:
    """The traceback, without the frames by which fzero reached the user's code."""
    start = error.__traceback__
    while start is not None and start.tb_frame.f_code.co_filename.startswith(_FZERO):
        start = start.tb_next
    return "".join(traceback.format_exception(type(error), error, start or error.__traceback__)).rstrip()
