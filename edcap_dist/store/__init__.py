"""Results that outlive a process: a store's manifest, labels and ledger, on a disk or in a bucket."""
