"""The backend for a CPU, in plain torch. Beside the matrix products, time goes by the call, so calls are few."""
