import sys

from fused_backend._cli.main import main

sys.exit(main())
