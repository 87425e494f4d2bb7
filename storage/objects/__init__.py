"""What all object stores share: retries, deadlines, parallel transfers and conditional writes.

A service adds a `Client`, which connects and explains its errors, and a `Bucket`, which spells each kind of request.
"""
