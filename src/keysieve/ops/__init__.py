"""The operations. Each folder has a signature (`api`), its resolution, its reference and its back ends."""
