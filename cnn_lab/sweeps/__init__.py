"""Many runs: check, launch, search, rank."""
