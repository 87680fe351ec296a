"""A sorting line whose parcels are shown as pictures."""
