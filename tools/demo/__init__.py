"""Makes the toy model and drafter in demo/. See docs/internals/demo.md."""
