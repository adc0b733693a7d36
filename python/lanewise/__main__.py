import sys

from lanewise._cli import main

sys.exit(main())
