"""Keeping a client's errors from the server, since an exception's text can quote a record."""

import logging
import traceback
from collections.abc import Callable

from flwr.app import Error, Message

from fedsim.core.client_log import FAILED, ClientLog
from fedsim.core.errors import describe
from fedsim.federation.flower_internals import ErrorCode

_log = logging.getLogger("fedsim.client")


def answer_privately(message: Message, log: ClientLog, answer: Callable[[], Message]) -> Message:
    """Return `answer()`. If that fails, keep why in the client's log, and reply that it did."""
    try:
        return answer()
    except (Exception, SystemExit) as error:
        records = message.content.config_records.values()
        number = next((r[k] for r in records for k in ("server-round", "round") if k in r), 0)
        # Without the error's text, since this goes to logs/, outside private/.
        _log.debug("The client failed at:\n%s", "".join(traceback.format_tb(error.__traceback__)))
        log.note_error(number if isinstance(number, int) else 0, describe(error))
        return Message(Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, FAILED), reply_to=message)
