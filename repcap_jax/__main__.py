"""`python -m repcap_jax` is the `repcap` command."""

from repcap_jax.cli.main import main

if __name__ == "__main__":
    main()
