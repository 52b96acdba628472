"""validate.py SCHEMA [POINTER FILE]...: checks each JSON or TOML file against a part of a schema.

An empty pointer means the whole schema.
"""

import json
import sys
import tomllib
from pathlib import Path

from jsonschema import Draft202012Validator

document = json.loads(Path(sys.argv[1]).read_text())
document.pop("$schema", None)
for pointer, path in zip(sys.argv[2::2], map(Path, sys.argv[3::2]), strict=True):
    print(path, file=sys.stderr)
    read = tomllib.loads if path.suffix == ".toml" else json.loads
    schema = {**document, "$ref": pointer} if pointer else document
    Draft202012Validator(schema).validate(read(path.read_text()))
