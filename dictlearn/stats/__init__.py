"""Statistics that evaluation, attribution and the `analysis` package share. They are not a public interface."""
