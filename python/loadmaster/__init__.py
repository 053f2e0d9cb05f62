"""Plans machine-learning work onto hardware before anyone pays for a GPU hour.

Only the names exported here are public. Deeper modules are private and may change.
"""

from loadmaster import lazy

# Each name is imported when it is first used, so that a program pays only for the planners that it calls.
__all__, __getattr__, __dir__ = lazy.exports(
    globals(),
    {
        "_core": "__version__",
        "batches.balancing": "Balance balance split_work",
        "batches.collator": "PackedCollator",
        "batches.cost_model": "CostModel",
        "batches.epochs": "EpochPlan",
        "batches.micro": "MicroBatches count_micro_batches micro_batches",
        "batches.packed_dataset": "pack_dataset",
        "batches.packing": "Packing pack",
        "batches.plan": "BatchPlan",
        "batches.planner": "BatchPlanner",
        "batches.sampler": "PackedBatchSampler",
        "batches.trainer": "PackedTrainerMixin",
        "models.checkpoint": "Checkpoint",
        "hardware.cluster": "Cluster",
        "files.lengths": "load_lengths",
        "hardware.machine": "Machine",
        "models": "Model",
        "serving.workflow": "Workflow",
        "placement.plan": "PlacementPlan",
        "placement.planner": "plan_placement",
        "placement.quantizations": "QuantizationTable compare_quantizations",
        "plans": "load_plan",
        "errors": "InfeasibleError InputError LoadmasterError LoadmasterWarning",
        "training.estimate": "TrainingEstimate",
        "training.layout": "Layout",
        "training.pipeline": "PipelinePlacement",
        "serving.metrics": "ServingMetrics",
        "training.timeline": "PipelineTimeline",
        "reports": "report",
        "serving.evaluation": "evaluate_serving evaluate_serving_many",
        "serving.frontier": "ServingFrontier serving_frontier",
        "serving.plan": "ServingPlan",
        "serving.planner": "plan_serving",
        "serving.scaling": "ServingCapacity scale_serving",
        "sweeps.result": "Sweep",
        "sweeps.sweeping": "sweep",
        "training.calibration.calibrate": "calibrate",
        "training.calibration.result": "Calibration",
        "training.improvement": "TrainingImprovement",
        "training.improve": "improve_training",
        "training.offsets": "adapt_pipeline",
        "training.plan": "TrainingPlan",
        "training.planner": "estimate_training plan_training simulate_training",
        "training.predictions": "Predictions predict_runs",
        "training.simulation": "simulate_pipeline",
        "training.sizing": "ClusterSizing size_cluster",
    },
)
