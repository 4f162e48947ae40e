"""Each test here aims at an error bound. `make weaken` shows that it fails without that bound."""
