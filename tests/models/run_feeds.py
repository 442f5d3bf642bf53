"""Runs pickled feeds through one model. TOLVA_ISA is read on import, so each table needs a process."""

import pickle
import sys
from pathlib import Path

import tolva

if __name__ == "__main__":
    path, exchange = map(Path, sys.argv[1:])
    model = tolva.Model(path, tolva.Context(threads=2))
    results = [list(model.run(feed)) for feed in pickle.loads(exchange.read_bytes())]
    exchange.write_bytes(pickle.dumps((tolva.build_info()["isa"], results)))
