"""Mailboxes and WhatsApp's exports, with a record for each message and a `sender` column."""

import email
import mailbox
import re
from collections.abc import Iterator
from contextlib import closing, suppress
from email.errors import HeaderParseError
from email.header import Header, decode_header, make_header
from email.message import Message
from html.parser import HTMLParser
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import cast

from fedsim.core.charset import decode
from fedsim.core.errors import InputError, blaming
from fedsim.data.readers.base import Request, SourceRow
from fedsim.data.readers.columns import one_text
from fedsim.data.readers.objects import read_objects

_THEN_A_HEADER = rb".*\r?\n[\w-]+:"
_BEFORE_FIRST_MAIL = re.compile(rb"(?:\xef\xbb\xbf)?\s*(?=From " + _THEN_A_HEADER + rb")")
_UNESCAPED = re.compile(rb"^From (?!" + _THEN_A_HEADER + rb")", re.M)  # which starts no mail
_INLINE = {"a", "b", "code", "em", "font", "i", "small", "span", "strong", "sub", "sup", "u"}
_MAIL_COLUMNS = ("text", "sender", "from", "to", "subject", "date")

# A phone's language decides the order of the date, its marks, and whether there is an AM or PM.
_DATE, _TIME = r"\d{1,4}[./-] ?\d{1,2}[./-] ?\d{1,4}\.?", r"\d{1,2}[:.]\d\d(?:[:.]\d\d)?"
_HALF_DAY = r"(?:[^\W\d]{1,2}\.?[^\S\n]?){1,3}"
_WHEN = rf"{_DATE},? (?:{_HALF_DAY})?{_TIME}(?:[^\S\n]?{_HALF_DAY})?"
_LOG = r"\d{4}-\d\d-\d\d \d"  # a program's log, which has no comma there
_MARK = "\u200e"  # left to right. An iPhone puts it before whatever nobody typed
_STAMP = re.compile(rf"^[{_MARK}\u200f]?(?:\[(?!{_LOG})({_WHEN})\] |(?!{_LOG})({_WHEN}) - )", re.M)
_NOT_TYPED = re.compile(  # as <Media omitted>. An Android phone marks none of the others
    rf"{_MARK}.*|[^\n]*{_MARK}(?:<[^<>]+>|\w+ omitted)|<[^<>\n]+>|null"
    r"|(?:This message was|You) deleted(?: this message)?",
    re.S,
)
_ADDED_BY_THE_APP = re.compile(rf"\A\S[^\n]* \(file attached\)|{_MARK}?<This message was edited>\Z")
_SENDER = re.compile(r'[^\n"“]{1,60}')  # a notice quotes a group's name, which may hold a colon


def is_mailbox(content: bytes) -> bool:
    """Whether a file starts as an mbox does, with a sender and a time."""
    head = content[:4096]
    return (
        re.match(rb"\W*From \S+ .*\d:\d\d" + _THEN_A_HEADER, head.replace(b"\0", b"")) is not None
    )


def read_mailbox(content: bytes, request: Request) -> Iterator[SourceRow]:
    """Yield each mail's body, without its headers and attachments."""
    if not (start := _BEFORE_FIRST_MAIL.match(content)):
        raise InputError(
            "an mbox starts with 'From ' and then a header, and is not UTF-16. Export it again."
        )
    # The library opens a path, and for writing if it can.
    with TemporaryDirectory() as scratch:
        (copy := Path(scratch, "mbox")).write_bytes(
            _UNESCAPED.sub(b">From ", content[start.end() :])
        )
        with closing(mailbox.mbox(copy, create=False)) as box:
            mails = (
                _mail(f"mail {n}", box.get_bytes(key), request)
                for n, key in enumerate(box.iterkeys(), 1)
            )
            yield from read_objects(mails, _MAIL_COLUMNS, request)
    _note(request, "a mailbox")


def _mail(place: str, raw: bytes, request: Request) -> tuple[str, dict[str, str]]:
    # The older parser, as the newer one raises on headers that people's mail really has.
    mail = email.message_from_bytes(raw)
    fields = {name: _header(mail, name) for name in _MAIL_COLUMNS[2:]}
    with blaming(place):
        text = one_text(_text(part, request) for part in _bodies(mail))
    address = re.search(r"[^\s<>\"(),]+@[^\s<>\"(),]+(?!.*<)", fields["from"])
    sender = (address[0] if address else fields["from"]).casefold()
    return place, fields | {"text": text, "sender": sender, "from": sender}


def _header(mail: Message, name: str) -> str:
    value: str | Header = mail.get(name, "")
    with suppress(ValueError, LookupError, HeaderParseError):
        pieces = decode_header(value)
        value = make_header(
            [(text, "utf-8" if coding == "unknown-8bit" else coding) for text, coding in pieces]
        )
    return " ".join(str(value).split())


def _bodies(part: Message) -> Iterator[Message]:
    """Yield the parts that a reader sees: of alternatives, the plain one."""
    if part.get_content_disposition() == "attachment":
        return
    if part.get_content_type() in ("text/plain", "text/html"):
        yield part
    elif part.get_content_maintype() == "multipart":
        inner = [list(_bodies(each)) for each in part.get_payload() if isinstance(each, Message)]
        if part.get_content_subtype() == "alternative":  # the plainest comes first
            inner = list(filter(None, inner))[:1]
        yield from chain.from_iterable(inner)


def _text(body: Message, request: Request) -> str:
    raw, text = cast(bytes, body.get_payload(decode=True)), None
    with suppress(LookupError, UnicodeError):
        text = raw.decode(body.get_content_charset("ascii"))
    if text is None:
        fix = f"Name its encoding in {request.section}.encoding."
        text, _ = decode(raw, request.settings.encoding, fix=fix)
    text = re.sub(r"^>(>*From )", r"\1", text, flags=re.M)  # which the format escapes
    return _Visible().of(text) if body.get_content_subtype() == "html" else text


class _Visible(HTMLParser):
    """The words of a mail that has only HTML."""

    _text, _hidden = "", False

    def of(self, page: str) -> str:
        self.feed(page)
        self.close()
        return re.sub(r" ?\n[ \n]*", "\n", self._text)

    def handle_starttag(self, tag: str, attrs: object) -> None:
        self._hidden = tag in ("style", "script", "title")
        self._text += "" if tag in _INLINE else "\n"

    def handle_endtag(self, tag: str) -> None:
        self._hidden = False
        self._text += "" if tag in _INLINE else "\n"

    def handle_data(self, data: str) -> None:
        self._text += "" if self._hidden else re.sub(r"\s+", " ", data)


def is_chat_export(text: str) -> bool:
    """Whether a text starts as WhatsApp's export does, and most of its entries have a sender."""
    start = text[:10_000].lstrip()
    spoken = [bool(fields["sender"]) for _, fields in _messages(start)]
    return bool(_STAMP.match(start)) and 2 * sum(spoken) >= len(spoken)


def read_chat_export(text: str, request: Request) -> Iterator[SourceRow]:
    """Yield each message. The app's own notices and attachments count as empty."""
    yield from read_objects(_messages(text), ("text", "sender", "date"), request)
    _note(request, "a WhatsApp export")


def _messages(text: str) -> Iterator[tuple[str, dict[str, str]]]:
    stamps, number = _STAMP.finditer(text), 0
    stamp = next(stamps, None)
    while stamp:
        following, number = next(stamps, None), number + 1
        sender, _, said = text[stamp.end() : following and following.start()].partition(": ")
        notice = not (said and _SENDER.fullmatch(sender))
        said = _ADDED_BY_THE_APP.sub("", said.strip()).strip()
        fields = {"sender": "" if notice else sender.strip(f"~ \u202a\u202c\u202f{_MARK}")}
        fields["text"] = "" if notice or _NOT_TYPED.fullmatch(said) else said
        yield f"message {number}", fields | {"date": stamp[1] or stamp[2]}
        stamp = following


def _note(request: Request, kind: str) -> None:
    if request.settings.client is None:
        request.notes.append(
            f"This is {kind}, so a record is a message. For clients, set data.client to sender."
        )
