"""The C engine, as Python objects. Only this package imports the compiled module."""
