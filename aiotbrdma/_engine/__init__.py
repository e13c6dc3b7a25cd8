"""The C engine, as Python objects. Nothing outside this package sees cffi."""
