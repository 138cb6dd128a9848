"""`python run.py ...` is the same program as the installed `ctr-estimator ...`."""

from ctr_estimator.cli import main

if __name__ == "__main__":
    main()
