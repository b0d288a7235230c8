# MLflow. Needs the extra `mlflow`. MLFLOW_TRACKING_URI names the server or store.
_target_: equipart.training.MlflowTracker
experiment: null  # null is MLFLOW_EXPERIMENT_NAME, or else equipart
name: null  # null is the name of run_dir
