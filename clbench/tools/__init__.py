"""What is done with runs: reports, verification, tuning, analysis and checks."""
