"""Times mlxtend's fpgrowth: python -m benchmarks.peers.fpgrowth FILE MIN_SUPPORT

Prints "ready" once the baskets are a frame, and then the seconds and the number of itemsets.
"""

import sys
import time
from pathlib import Path

import pandas as pd
from mlxtend.frequent_patterns import fpgrowth
from mlxtend.preprocessing import TransactionEncoder

if __name__ == "__main__":
    baskets = [line.split() for line in Path(sys.argv[1]).read_text().splitlines()]
    frame = pd.DataFrame(TransactionEncoder().fit_transform(baskets))
    print("ready", flush=True)
    start_time = time.perf_counter()
    itemsets = fpgrowth(frame, min_support=float(sys.argv[2]))
    print(time.perf_counter() - start_time, len(itemsets))
