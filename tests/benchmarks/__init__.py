"""`make bench`: this library beside its peers and the machine's limits, interleaved.

A contender is a module with `serve(job)` and `run(job, address)`, each run in a fresh process.
"""
