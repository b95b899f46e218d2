"""Collect the schemas that pydantic, zod and public MCP servers write, as files for check_schemas.py.

It installs those packages into FOLDER, with pip and npm.
"""

import json
import subprocess
import sys
import venv
from pathlib import Path
from typing import Any

import click

# Each type, with a value that it accepts.
PYDANTIC: dict[str, Any] = {
    "str": 'caf\u00e9 "x"\n', "int": -3, "float": 1.5, "bool": True, "bytes": "ab", "Any": {"b": [1, None], "a": "x"},
    "Decimal": 1.5, "condecimal(max_digits=5, decimal_places=2)": 12.5, "Fraction": "1/3", "complex": "1+2j",
    "date": "2024-02-29", "time": "10:30:00Z", "datetime": "2024-01-02T03:04:05.5+01:00", "timedelta": "P1DT2H",
    "PastDate": "2001-01-01", "AwareDatetime": "2024-01-02T03:04:05Z", "NaiveDatetime": "2024-01-02T03:04:05",
    "UUID": "123e4567-e89b-12d3-a456-426614174000", "UUID4": "123e4567-e89b-42d3-a456-426614174000",
    "Path": "/a/b c", "Pattern": "^a+$", "IPv4Address": "10.0.0.1", "IPv6Address": "::1", "IPv4Network": "10.0.0.0/8",
    "IPvAnyAddress": "fe80::1", "IPvAnyNetwork": "10.0.0.0/8", "IPvAnyInterface": "10.0.0.1/8",
    "EmailStr": "ann.b+c@example.com", "NameEmail": "Ann <ann@example.com>", "AnyUrl": "ftp://a.example/b",
    "HttpUrl": "https://example.com/a?b=1#c", "PostgresDsn": "postgres://u:p@a:1/d", "SecretStr": "x",
    "Base64Str": "YWI=", "Json": "[1]", "ByteSize": "1 KiB", "PositiveInt": 1, "NonPositiveFloat": -0.25,
    "FiniteFloat": 2.5, "StrictInt": 7, "conint(gt=0, lt=2**63, multiple_of=5)": 2**60 - 1,
    "confloat(ge=0, le=1, multiple_of=0.01)": 0.25, "constr(min_length=2, max_length=3)": "\u00e9\u96ea",
    "List[int]": [1, 2], "conlist(str, **{MOST: 2})": ["a", "b"], "Set[str]": ["b", "a"], "FrozenSet[Colour]": ["red"],
    "Deque[int]": [], "Tuple[int, str]": [1, "a"], "Tuple[int, ...]": [1, 2, 3], "Tuple[()]": [], "Point": [1, 2],
    "dict": {"a-b": 1}, "Dict[str, int]": {"Content-Type": 1}, "Dict[int, str]": {"1": "a"},
    "Dict[Literal['apples', 'pears'], int]": {"pears": 1, "apples": 2}, "Dict[Colour, Cat]": {"red": {"kind": "cat"}},
    "Dict[UUID, int]": {"123e4567-e89b-12d3-a456-426614174000": 1}, "Dict[constr(max_length=2), int]": {"ab": 1},
    "Optional[int]": None, "Union[int, str]": "a", "Literal['a', 1, None]": 1, "Colour": "red", "Level": 2,
    "Annotated[Union[Cat, Dog], Field(discriminator='kind')]": {"kind": "dog", "age": 2, "name": "Rex"},
    "Tree": {"children": [{"name": "b"}], "name": "a"}, "Movie": {"year": 1}, "Place": {"city": "Oslo"},
}  # fmt: skip
_PYDANTIC_PROGRAM = """
import json, sys, pydantic
from dataclasses import dataclass
from datetime import *
from decimal import Decimal
from enum import Enum, IntEnum
from fractions import Fraction
from ipaddress import *
from pathlib import Path
from typing import *
from uuid import UUID
from pydantic import *
from typing_extensions import TypedDict
MODERN = hasattr(BaseModel, "model_json_schema")
MOST = "max_length" if MODERN else "max_items"
Colour = Enum("Colour", {"red": "red", "green": "green"})
Level = IntEnum("Level", "low high")
Point = NamedTuple("Point", [("x", int), ("y", int)])
Movie = TypedDict("Movie", {"title": str, "year": int}, total=False)
class Cat(BaseModel): kind: Literal["cat"]
class Dog(BaseModel): kind: Literal["dog"]; name: str = ""; age: int = 0
class Tree(BaseModel): name: str; children: List["Tree"] = []
MODERN or Tree.update_forward_refs()
@dataclass
class Place: city: str
groups = []
for kind, value in json.load(sys.stdin).items():
    try:
        model = create_model("Model", value=(eval(kind), ...), note=(Optional[str], None))
        schema = model.model_json_schema() if MODERN else model.schema()
    except Exception:
        continue  # this version lacks it
    value = value if MODERN else {"timedelta": 86400.0, "ByteSize": 1024}.get(kind, value)
    if kind != "Optional[int]" or MODERN:  # version 1 leaves null out of the schema
        groups.append({"description": kind, "schema": schema, "tests": [{"data": {"value": value}, "valid": True}]})
json.dump(groups, sys.stdout)
"""
ZOD: dict[str, Any] = {
    "z.string()": "x", "z.number()": -1.5, "z.number().int()": 2**53 - 1, "z.boolean()": False, "z.null()": None,
    "z.any()": [1], "z.unknown()": "x", "z.literal('a')": "a", "z.enum(['a', 'b'])": "b", "z.bigint()": 2**60,
    "z.date()": "2024-01-02T03:04:05Z", "z.float32()": 1.5, "z.float64()": 1.5, "z.int32()": -7,
    "z.number().positive().multipleOf(0.5)": 1.5, "z.number().gt(0).lt(1)": 0.5, "z.number().optional()": 1,
    "z.number().nullable()": None, "z.number().nullish()": None, "z.array(z.number().optional())": [1],
    "z.number().default(3)": 3, "z.never().optional().or(z.number())": 1, "z.string().email()": "ann.b@example.com",
    "z.string().url()": "https://example.com/a", "z.string().uuid()": "123e4567-e89b-42d3-a456-426614174000",
    "z.guid()": "123e4567-e89b-02d3-0456-426614174000", "z.string().emoji()": "\U0001f989", "z.hex()": "ab12",
    "z.string().nanoid()": "V1StGXR8_Z5jdHi6B-myT", "z.string().cuid()": "cjld2cjxh0000qzrmn831i7rn",
    "z.string().cuid2()": "tz4a98xxat96", "z.string().ulid()": "01ARZ3NDEKTSV4RRFFQ69G5FAV", "z.e164()": "+4712345678",
    "z.string().base64()": "YWI=", "z.string().base64url()": "YWJj", "z.string().jwt()": "eyJhbGciOiJIUzI1NiJ9.e30.x",
    "z.string().datetime()": "2024-02-29T03:04:05.123Z", "z.string().datetime({local: true})": "2024-01-02T03:04:05Z",
    "z.string().datetime({offset: true})": "2024-01-02T03:04:05+02:00", "z.string().date()": "2024-02-29",
    "z.iso.time()": "10:30", "z.string().duration()": "P1DT2H", "z.string().ip()": "10.0.0.1", "z.ipv4()": "10.0.0.1",
    "z.ipv6()": "2001:db8::1", "z.cidrv4()": "10.0.0.0/8", "z.cidrv6()": "2001:db8::/32", "z.hostname()": "a.example",
    "z.mac()": "00:1A:2B:3C:4D:5E", "z.string().startsWith('a.').endsWith('/b')": "a.x/b",
    "z.string().includes('b')": "abc", "z.string().lowercase()": "a b", "z.string().length(2)": "ab",
    "z.string().regex(/^(?=.*\\d)(\\w)\\1\\w+\\b/)": "aab1 x", "z.templateLiteral(['id-', z.number()])": "id-1",
    "z.array(z.string()).nonempty()": ["a"], "z.set(z.number())": [1, 2], "z.tuple([z.string(), z.number()])": ["a", 1],
    "z.tuple([z.string()]).rest(z.number())": ["a", 1, 2], "z.map(z.string(), z.number())": [["a", 1]],
    "z.record(z.string(), z.number())": {"a b": 1}, "z.record(z.enum(['a', 'b']), z.number())": {"a": 1, "b": 2},
    "z.partialRecord(z.enum(['a', 'b']), z.number())": {"b": 2}, "z.json()": {"a": [1, {"b": None}]},
    "z.record(z.string().regex(/^x/), z.number())": {"xy": 1},
    "z.object({a: z.number()}).passthrough()": {"a": 1, "b": 2},
    "z.union([z.string(), z.array(z.string())])": ["a"], "z.string().min(1).and(z.string().max(3))": "ab",
    "z.object({a: z.number()}).and(z.object({b: z.string()}))": {"a": 1, "b": "x"},
    "z.discriminatedUnion('k', [z.object({k: z.literal('a')}), z.object({k: z.literal('b'), n: z.number()})])":
        {"k": "b", "n": 1},
    "(tree = z.object({name: z.string(), children: z.lazy(() => z.array(tree)).optional()}))":
        {"name": "a", "children": [{"name": "b"}]},
}  # fmt: skip
_ZOD_PROGRAM = """
const [, library, target] = process.argv, { z } = require(library), groups = [];
const { zodToJsonSchema } = require("zod-to-json-schema");
for (const [kind, value] of JSON.parse(require("fs").readFileSync(0))) {
  try {
    let tree;
    const model = z.object({ value: eval(kind), note: z.string().optional() });
    const schema = library == "zod" ? z.toJSONSchema(model, { target }) : zodToJsonSchema(model, { target });
    groups.push({ description: kind, schema, tests: [{ data: { value }, valid: true }] });
  } catch {}  // this version lacks it
}
console.log(JSON.stringify(groups));
"""
ZOD_TARGETS = {"zod": ("draft-2020-12", "draft-7", "openapi-3.0"), "zod3": ("jsonSchema7", "openApi3")}
PYDANTIC_VERSIONS = ("1.10", "2.7", "2")
# Each package, with its command.
NPM_SERVERS = {
    "@modelcontextprotocol/server-filesystem": ["mcp-server-filesystem", "."],
    "@modelcontextprotocol/server-memory": ["mcp-server-memory"],
    "@modelcontextprotocol/server-everything": ["mcp-server-everything"],
    "@modelcontextprotocol/server-sequential-thinking": ["mcp-server-sequential-thinking"],
    "@modelcontextprotocol/server-github": ["mcp-server-github"],
    "@playwright/mcp": ["playwright-mcp"],
    "@notionhq/notion-mcp-server": ["notion-mcp-server"],
}
PIP_SERVERS = ("mcp-server-git", "mcp-server-time", "mcp-server-fetch")


def output_of(command: list[Any], folder: Path, given: Any = None) -> str:
    done = subprocess.run(command, cwd=folder, input=json.dumps(given), stdout=subprocess.PIPE, text=True, check=True)
    return done.stdout


def pydantic_groups(python: Path | str = sys.executable) -> list[dict[str, Any]]:
    return json.loads(output_of([python, "-c", _PYDANTIC_PROGRAM], Path(), PYDANTIC))


def programs_with(folder: Path, *packages: str) -> Path:
    venv.create(folder, with_pip=True)
    output_of([folder / "bin/pip", "install", "--quiet", *packages], folder)
    return folder / "bin"


def tools_of(command: list[Any], folder: Path) -> list[dict[str, Any]]:
    """It only asks the server for their list."""
    opening = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "x", "version": "1"}}
    with subprocess.Popen(command, cwd=folder, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:

        def send(method: str, **fields: Any) -> None:
            print(json.dumps({"jsonrpc": "2.0", "method": method, **fields}), file=server.stdin, flush=True)

        def result() -> Any:
            return next(message for message in map(json.loads, server.stdout) if "result" in message)["result"]

        send("initialize", id=1, params=opening)
        result()
        send("notifications/initialized")
        send("tools/list", id=2)
        tools = result()["tools"]
        server.kill()
    return [{"description": tool["name"], "schema": tool["inputSchema"], "tests": []} for tool in tools]


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(file_okay=False, resolve_path=True, path_type=Path))
def main(folder: Path) -> None:
    node = folder / "node"
    node.mkdir(parents=True, exist_ok=True)
    for version in PYDANTIC_VERSIONS:
        python = programs_with(folder / f"python-{version}", f"pydantic[email]=={version}.*") / "python"
        (folder / f"pydantic-{version}.json").write_text(json.dumps(pydantic_groups(python)))

    packages = ["zod@4", "zod3@npm:zod@3", "zod-to-json-schema", *NPM_SERVERS]
    output_of(["npm", "install", "--prefix", node, "--ignore-scripts", *packages], node)
    for library, targets in ZOD_TARGETS.items():
        for target in targets:
            groups = output_of(["node", "-e", _ZOD_PROGRAM, library, target], node, list(ZOD.items()))
            (folder / f"{library}-{target}.json").write_text(groups)

    programs = programs_with(folder / "python-servers", *PIP_SERVERS)
    commands = [[node / "node_modules/.bin" / name, *words] for name, *words in NPM_SERVERS.values()]
    for command in [*commands, *([programs / name] for name in PIP_SERVERS)]:
        (folder / f"{command[0].name}.json").write_text(json.dumps(tools_of(command, node)))
    print(f"Now run check_schemas.py --tools {folder}", file=sys.stderr)


if __name__ == "__main__":
    main()
