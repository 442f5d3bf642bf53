"""Prints setup.py's compiler flags as Make rules, so that the C tests check the code that is shipped."""

import ast
import sys
from pathlib import Path

# Only the constants are evaluated: setup.py's imports would need an environment, and these tests need none.
statements = ast.parse(Path("setup.py").read_text()).body
constants = [node for node in statements if isinstance(node, ast.Assign | ast.AugAssign)]
settings = {"Path": Path}
exec(compile(ast.Module(constants, []), "setup.py", "exec"), settings)

machine = sys.argv[1].partition("-")[0].replace("arm64", "aarch64").replace("amd64", "x86_64")
print("FLAGS :=", *settings["FLAGS"])
print("PYTHON_FLAGS :=", *settings["PYTHON_FLAGS"])
for isa, (architecture, flags) in settings["ISAS"].items():
    if architecture == machine:
        print(f"%_{isa}.o: FLAGS +=", *flags)
    else:
        print(f"FOREIGN += %_{isa}.c")
