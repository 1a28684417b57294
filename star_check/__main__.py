import sys
from pathlib import Path

from star_check.claims import check

is_confirmed, line = check(Path(sys.argv[1])) if len(sys.argv) == 2 else (False, "usage: python -m star_check DIR")
print(line)
sys.exit(not is_confirmed)
