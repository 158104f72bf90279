import sys

from grpo_ops.cli import main

sys.exit(main())
