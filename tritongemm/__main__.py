from tritongemm.cli import main

raise SystemExit(main())
