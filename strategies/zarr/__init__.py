"""The zarr backend: a Zarr v3 group with one array for each tensor. See docs/zarr.md."""
