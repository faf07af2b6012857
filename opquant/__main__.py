from opquant.cli import main

raise SystemExit(main())
