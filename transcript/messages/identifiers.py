"""Finding the strings that are useless unless kept word for word."""

import re

_LONGEST = 200  # characters; anything longer is data

# Text is first cut into words in one pass, so the costlier pattern only ever sees short ones.
_WORD = re.compile(
    r"https?://[^\s<>\"'`\\)\]}|\u2026\u3000-\u303f\uff00-\uffef]++|[\w~/.#@:+\\-]{5,}+", re.ASCII
)
_PLACE = re.compile(r"(?<=[a-z])(?::\d+){1,2}$")
_FILE = re.compile(
    r"""(?:[A-Za-z]:)?[\w~.@+/\\-]*[/\\][\w.@+-]*\w\.[a-z]\w{0,7}      # a file in a folder
    | (?:~|\.\.?|/[\w.@-]+|[A-Za-z]:)(?:[/\\][\w.@+-]+)+/?             # a rooted path
    | [\w-]+(?:\.[\w-]+)*\.(?:py|[jt]sx?|jsonl?|md|txt|ya?ml|toml|rs|go|java|rb|cpp|sh|sql|csv
        |html|css|pdf|xlsx|docx|ini|cfg)
    """,
    re.ASCII | re.VERBOSE,
)
_OTHER = re.compile(
    r"""\w+://.+
    | [\w.+-]+@[\w.-]+\.[A-Za-z]+                                       # an email address
    | (?:localhost|[\w-]+(?:\.[\w-]+)+):\d{2,5}                        # host:port
    | \d{1,3}(?:\.\d{1,3}){3}
    | (?=.*\d{6})[\w#+-]+
    | (?=.*\d)(?=.*[\da-fA-F]{8})[\w-]+                                # a hash or a UUID
    | [A-Za-z]+(?:[_-][A-Za-z]+)*[_-]\d{3,}                            # ERR_4021, job_nightly_317
    | [A-Z]{2,}-\d+ | \#\w*\d{3,}                                      # a ticket
    | (?=.*\d)(?=.*[A-Z].*[A-Z])[A-Z\d]{6,}                            # a code in capitals
    """,
    re.ASCII | re.VERBOSE,
)


def identifiers(text: str) -> list[str]:
    """Each URL, path, address, hash, long number and code in the text, once, in order."""
    found: dict[str, None] = {}
    for word in dict.fromkeys(_WORD.findall(text)):
        if len(word) > _LONGEST or (word := word.rstrip(".,;:!?*\\")).isalpha():
            continue
        if _FILE.fullmatch(path := _PLACE.sub("", word).lstrip("@")):
            found[path] = None
        elif _OTHER.fullmatch(word):
            found[word] = None
        elif ":" in word:  # as in id:12345678
            found |= dict.fromkeys(filter(_OTHER.fullmatch, word.split(":")))
    return list(found)
