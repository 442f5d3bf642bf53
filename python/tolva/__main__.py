import sys

from tolva._cli import main

sys.exit(main())
