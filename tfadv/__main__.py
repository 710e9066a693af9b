import sys

from tfadv.cli import main

sys.exit(main())
