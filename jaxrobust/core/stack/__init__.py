"""A pytree as rows: its layout, mixing that is still to be applied, and where it lives on a mesh."""
