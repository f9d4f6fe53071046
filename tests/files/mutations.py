"""Seeded changes to bytes, lines of text, JSON documents, zip archives and protobuf messages."""

import copy
import io
import re
import zipfile

NUMBERS = [0, 1, -1, 2, 3, 7, 255, 65_536, 10**6, 2**31 - 1, 2**31, 2**32, 2**63, -(2**63), 10**30]
VALUES = [
    *NUMBERS,
    0.5,
    1e308,
    float("nan"),
    float("inf"),
    None,
    True,
    "",
    "x",
    "../x",
    "7",
    [],
    [0],
    [[]],
    {},
]
WORDS = [
    *"\t\n\r\0\"' ,;|#=[]{}.-\ufeff\u2028\u00a0\u00b2\u0663",
    *(
        "",
        "NA",
        "inf",
        "nan",
        "1e999",
        "1,400",
        "1.400,5",
        "9" * 20,
        "9" * 5000,
        "2024-01-31",
        "true",
        "id",
        "class",
    ),
    *map(str, NUMBERS),
]


def of_bytes(data, random):
    data = bytearray(data)
    # Headers and footers say the most.
    span = random.choice([len(data), len(data), 32, -200])
    at = int(random.random() * span) % max(1, len(data))
    match random.randrange(6):
        case 0:
            del data[at:]
        case 1:
            del data[at : at + random.choice([1, 4, 50])]
        case 2:
            data[at:at] = data[random.randrange(len(data) + 1) :][:20]
        case 3:
            data[at : at + 4] = (random.choice(NUMBERS) % 2**32).to_bytes(4, random.choice(["big", "little"]))
        case _:
            data[at : at + 1] = bytes([sum(data[at : at + 1]) ^ 1 << random.randrange(8)])
    return bytes(data)


def of_text(data, random):
    lines = data.decode("utf-8", "replace").split("\n")
    for _ in range(random.choice([1, 1, 2, 5])):
        at = random.randrange(min(len(lines), random.choice([3, len(lines), len(lines)])))
        match random.randrange(8):
            case 0:
                lines[at : at + 1] = [lines[at]] * random.choice([2, 40])
            case 1 if len(lines) > 1:
                del lines[at]
            case 2:
                del lines[at + 1 :]
            case 3:
                old, new = random.choice(_tokens(lines[at])), random.choice(WORDS)[:30]
                lines = [line.replace(old, new) for line in lines] if old else lines
            case _:
                tokens = _tokens(lines[at])
                tokens[random.randrange(len(tokens))] = random.choice(WORDS)
                lines[at] = "".join(tokens)
    return "\n".join(lines).encode()


def _tokens(line):
    return re.findall(r"[\w.-]+|.", line) or [""]


def of_document(document, random, values=VALUES):
    """Lists and dictionaries, with one entry changed, removed or repeated."""
    document = copy.deepcopy(document)
    owner, key = random.choice(list(_places(document, random)))
    old = owner[key]
    match random.randrange(7):
        case 0:
            del owner[key]
        case 1 if isinstance(owner, list):
            owner.insert(key, old)
        case 2:
            other, place = random.choice(list(_places(document, random)))
            owner[key] = copy.deepcopy(other[place])
        case 3 | 4 | 5 if isinstance(old, int | float) or str(old).isdigit():
            owner[key] = type(old)(random.choice(NUMBERS))
        case _:
            owner[key] = copy.deepcopy(random.choice(values))
    return document


def _places(value, random):
    if isinstance(value, dict | list):
        # Long lists of numbers must not crowd out the rest.
        for key in value if isinstance(value, dict) else random.sample(range(len(value)), min(3, len(value))):
            yield value, key
            yield from _places(value[key], random)


def of_archive(data, random, change):
    """With `change(name, contents)` applied to one member, so that the archive's own checksums hold."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    [name] = random.choices(list(members), [len(contents) ** 0.7 + 1 for contents in members.values()])
    members[name] = change(name, members[name])
    return archive_of(members)


def archive_of(members):
    result = io.BytesIO()
    with zipfile.ZipFile(result, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, contents in members.items():
            archive.writestr(name, contents)
    return result.getvalue()


def of_message(message, random):
    """A protobuf message with one field changed or cleared."""
    message = copy.deepcopy(message)
    fields = list(_fields(message))
    owner, name, value = random.choice(fields)
    texts = [each for *_, each in fields if isinstance(each, str)]

    def other(old):
        if isinstance(old, str):
            return random.choice(texts)
        if isinstance(old, bytes):
            return of_bytes(old, random)
        return random.choice([*NUMBERS[:10], float("nan")] if isinstance(old, float) else NUMBERS[:10])

    if random.random() < 0.2 or hasattr(value, "DESCRIPTOR"):
        owner.ClearField(name)
    elif isinstance(value, str | bytes | int | float):
        is_enum = owner.DESCRIPTOR.fields_by_name[name].enum_type
        setattr(owner, name, random.randrange(1 + (name == "type") * 10) if is_enum else other(value))
    elif hasattr(value[at := random.randrange(len(value))], "DESCRIPTOR") or random.random() < 0.3:
        del value[at]
    else:
        value[at] = other(value[at])
    return message


def _fields(message):
    for field, value in message.ListFields():
        yield message, field.name, value
        if field.message_type:
            for child in [value] if hasattr(value, "DESCRIPTOR") else value:
                yield from _fields(child)
