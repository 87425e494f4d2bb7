"""`ckpt-inspect doctor`: tries ckpt on the user's own devices, network and storage. `examination.py` has the steps."""
