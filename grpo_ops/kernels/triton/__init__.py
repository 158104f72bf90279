"""The two Triton routes. Importing any module here imports Triton."""
