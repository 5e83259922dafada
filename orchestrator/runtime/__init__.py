"""One run from request to end: resolving the job, supervising its attempts and recovering."""
