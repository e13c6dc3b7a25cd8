"""For `make`: writes the types of the compiled module, which mypy cannot look into."""

from pathlib import Path

from aiotbrdma._ffi import ffi, lib

STUB = Path(__file__).parent.parent / "aiotbrdma" / "_ffi.pyi"


def type_of(ctype):
    if ctype.kind in ("primitive", "enum"):
        return {"_Bool": "bool", "double": "float"}.get(ctype.cname, "int")
    return "None" if ctype.kind == "void" else "Any"


def declaration(name):
    if isinstance(member := getattr(lib, name), int):
        return f"{name}: int"
    function = ffi.typeof(member)
    arguments = "".join(f", _{at}: {type_of(each)}" for at, each in enumerate(function.args))
    return f"def {name}(self{arguments}, /) -> {type_of(function.result)}: ..."


members = "".join(f"    {declaration(name)}\n" for name in dir(lib))
STUB.write_text(f"from typing import Any\n\nclass _Library:\n{members}\nffi: Any\nlib: _Library\n")
