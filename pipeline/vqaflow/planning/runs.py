"""Resolve layers of settings into a run: a model and a chain of training phases."""

import math
from dataclasses import dataclass, replace
from typing import Any

from vqaflow.config.components import ComponentConfig, ComponentType
from vqaflow.config.settings import (
    RunSettings,
    SettingsLayer,
    TrainingSettings,
    get_settings_section,
    merge_layers,
    to_dotted_keys,
    validate_settings,
)
from vqaflow.errors import UserError
from vqaflow.options import WIDTH_MARKER
from vqaflow.planning.registry import ComponentRegistry
from vqaflow.stages.runs import TrainingConfig

BASELINE_OBJECTIVE = "cross_entropy"
DEFAULT_INFERENCE = ComponentConfig("argmax", {})
IMPORTED_EXTRACTOR = "imported"
COMPONENT_SECTIONS: dict[ComponentType, str] = {
    "Model": "models",
    "Objective": "objectives",
    "Extractor": "extractors",
    "Inference": "inferences",
}
SHARED_OBJECTIVE_KEYS = ("gamma", "branch_hidden")  # top-level settings that apply to each objective that has them


@dataclass(frozen=True)
class PhaseConfig:
    objective: ComponentConfig
    training_settings: TrainingSettings
    first_epoch: int
    needs_hints: bool  # the phase trains only on the questions that have hints

    def build_training_config(self) -> TrainingConfig:
        """Return the settings with one learning rate per epoch, so that later phases' schedules change no identity."""
        training = self.training_settings
        changes = sorted(training.schedule, key=lambda change: change.after)
        learning_rates = [
            training.learning_rate * [1, *(change.times for change in changes if change.after <= epoch)][-1]
            for epoch in range(self.first_epoch, self.first_epoch + training.epochs)
        ]
        return TrainingConfig(
            first_epoch=self.first_epoch,
            rates=learning_rates,
            batch_size=training.batch_size,
            optimizer=training.optimizer,
            betas=training.betas,
            epsilon=training.epsilon,
            clip=training.clip,
            precision=training.precision,
            balanced=training.balanced,
            start_at_prior=training.start_at_prior,
            max_steps=training.max_steps,
        )


@dataclass(frozen=True)
class RunConfig:
    settings: RunSettings
    seed: int
    model: ComponentConfig
    extractor: ComponentConfig | None  # None for a blind run
    phases: list[PhaseConfig]
    inference: ComponentConfig
    is_transductive: bool

    @property
    def objective_name(self) -> str:
        """The name of the last phase's objective."""
        return self.phases[-1].objective.name

    def list_shadowing_components(self, registry: ComponentRegistry) -> list[tuple[ComponentType, str]]:
        """Return the type and name of each user-defined component of this run that has a built-in one's name."""
        return [component for component in registry.list_shadowed_components() if self._uses_component(*component)]

    def _uses_component(self, component_type: ComponentType, name: str) -> bool:
        if component_type == "Objective":
            return any(phase.objective.name == name for phase in self.phases)
        component = getattr(self, component_type.lower())
        return component is not None and component.name == name

    def to_blind_run(self) -> RunConfig:
        return replace(self, settings=self.settings.model_copy(update={"blind": True}), extractor=None)

    def to_default_inference(self) -> RunConfig:
        return replace(self, inference=DEFAULT_INFERENCE, is_transductive=False)

    def flatten_settings(self) -> dict[str, Any]:
        """Return every setting that applies to this run, by dotted key."""
        objective = self.phases[-1].objective
        data_keys = {"data", "split", "text", "answers", "normalise_features", "hints", "max_predictions"}
        settings = {
            "model": self.model.name,
            "objective": objective.name,
            "gamma": 0.0 if objective.name == BASELINE_OBJECTIVE else objective.settings.get("gamma"),
            "inference": self.inference.name,
            "transductive": self.is_transductive,
            "fraction": self.settings.fraction,
            "seed": self.seed,
            "blind": self.settings.blind,
            "epochs": sum(phase.training_settings.epochs for phase in self.phases),
            **self.settings.model_dump(mode="json", include=data_keys),
            "training": self.phases[-1].training_settings.model_dump(mode="json"),
            "models": {self.model.name: self.model.settings},
            "objectives": {phase.objective.name: dict(phase.objective.settings) for phase in self.phases},
        }
        settings["objectives"][objective.name].pop("gamma", None)
        for phase in self.phases[:-1]:
            settings["objectives"][phase.objective.name]["training"] = phase.training_settings.model_dump(mode="json")
        if self.inference.settings:
            settings["inferences"] = {self.inference.name: self.inference.settings}
        if self.extractor:
            settings["features"] = self.extractor.name
            settings["extractors"] = {self.extractor.name: self.extractor.settings}
        return to_dotted_keys(settings)


class SettingsResolver:
    """Resolves `layers`, of which later ones take precedence. `width_scale` shrinks every `Width` setting."""

    def __init__(self, registry: ComponentRegistry, layers: list[SettingsLayer], width_scale: float = 1) -> None:
        self.registry, self.layers, self.width_scale = registry, layers, width_scale
        self.settings = validate_settings(RunSettings, merge_layers(layers))

    def resolve_run(self, seed: int = 0) -> RunConfig:
        settings = self.settings
        # Validate every configured component, even one that this run does not use.
        for component_type, section in COMPONENT_SECTIONS.items():
            for name in getattr(settings, section):
                self.resolve_component(component_type, name)
                training = get_settings_section(getattr(settings, section), name, "training")
                validate_settings(TrainingSettings, training, f"{section}.{name}.training")
        extractor = self.resolve_component("Extractor", settings.features)
        model = self.resolve_component("Model", settings.model)
        inference = self.resolve_component("Inference", settings.inference)
        is_transductive = self.registry.get_settings_class("Inference", inference.name).transductive
        run = RunConfig(settings, seed, model, extractor, self.resolve_phases(), inference, is_transductive)
        return replace(run, extractor=None) if settings.blind else run

    def resolve_phases(self) -> list[PhaseConfig]:
        """Return the phases in training order, by following `after`. At γ = 0 the baseline replaces the objective."""
        chain = [self.resolve_component("Objective", self.settings.objective)]
        if chain[0].settings.get("gamma") == 0:
            chain = [self.resolve_component("Objective", BASELINE_OBJECTIVE)]
        while previous_name := chain[0].settings["after"]:
            if any(objective.name == previous_name for objective in chain):
                raise UserError(f"objectives.{chain[0].name}.after forms a cycle back to {previous_name}.")
            chain.insert(0, self.resolve_component("Objective", previous_name))
        phases: list[PhaseConfig] = []
        for objective in chain:
            first_epoch = sum(phase.training_settings.epochs for phase in phases)
            objective_settings = self.registry.get_settings_class("Objective", objective.name)(**objective.settings)
            training = self.resolve_training_settings(objective.name)
            phases.append(PhaseConfig(objective, training, first_epoch, objective_settings.needs_hints()))
        return phases

    def resolve_component(self, component_type: ComponentType, name: str) -> ComponentConfig:
        """Merge and validate the settings that the layers give the component `name`."""
        settings_class = self.registry.get_settings_class(component_type, name)
        section, fields = COMPONENT_SECTIONS[component_type], settings_class.model_fields
        shared_keys = [key for key in SHARED_OBJECTIVE_KEYS if component_type == "Objective" and key in fields]
        values: SettingsLayer = {}
        for layer in self.layers:
            shared_values = {key: layer[key] for key in shared_keys if layer.get(key) is not None}
            values = merge_layers([values, shared_values, get_settings_section(layer, section, name)])
        values.pop("file", None)
        if component_type in ("Model", "Objective"):
            values.pop("training", None)
        settings = validate_settings(settings_class, values, f"{section}.{name}").model_dump(mode="json")
        for key, field in fields.items():
            if self.width_scale < 1 and WIDTH_MARKER in field.metadata:
                # A multiple of 8 stays divisible by the number of attention heads.
                settings[key] = min(settings[key], 8 * math.ceil(settings[key] * self.width_scale / 8))
        return ComponentConfig(name, settings, is_user_defined=(component_type, name) in self.registry.user_components)

    def resolve_training_settings(self, objective_name: str) -> TrainingSettings:
        """Merge the components' recipes, then each layer's general, model and objective `training`, in that order."""
        model_recipe = self.registry.get_settings_class("Model", self.settings.model).recipe
        objective_recipe = self.registry.get_settings_class("Objective", objective_name).recipe
        paths = [(), ("models", self.settings.model), ("objectives", objective_name)]
        layers = [get_settings_section(layer, *path, "training") for layer in self.layers for path in paths]
        return validate_settings(TrainingSettings, merge_layers([model_recipe, objective_recipe, *layers]), "training")
