"""Everything that imports Ray: Train, Tune, the Jobs API and the cluster's nodes."""
