#include "install/doctor/group_checks.h"

#include "compute/hosts/host_group.h"
#include "storage/reading/share.h"

namespace millrace {
namespace {

struct Depth {
  bool checks_model = false;
  bool is_deep = false;
  bool repairs = false;
};

void check_share(const Share& share, const DoctorRequest& request, Findings& findings,
                 const Cancellation& cancellation) {
  const std::vector<ExpertId> ids = share.experts->list();
  std::vector<std::byte> bytes(expert_layout(share.model.config.moe).size_bytes);
  const ByteProgress progress = request.progress("reading the share");
  size_t damaged = 0;
  for (size_t index = 0; request.is_deep && index < ids.size(); ++index) {
    cancellation.throw_if_requested();
    if (progress) progress(index * bytes.size(), ids.size() * bytes.size());
    if (share.experts->read(ids[index], bytes)) continue;
    ++damaged;
    if (request.repairs) share.experts->remove(ids[index]);
  }
  if (damaged == 0) {
    findings.ok("share", fmt::format("{} experts, {}", ids.size(), format_bytes(ids.size() * bytes.size())));
  } else if (request.repairs) {
    findings.repaired("share", fmt::format("{} damaged experts were removed", damaged));
  } else {
    findings.problem("share",
                     fmt::format("{} experts are damaged; under mpirun, run millrace doctor --repair", damaged));
  }
}

}  // namespace

Message diagnose_helper(Received& question, DoctorRequest request, const Cancellation& cancellation) {
  const auto depth = question.take<Depth>();
  request.is_deep = depth.is_deep;
  request.repairs = depth.repairs;
  Findings findings;
  check_runtime(request.notice, cancellation, findings);
  if (depth.checks_model) {
    findings.attempt("share", [&] {
      const std::optional<Share> share = Share::open(request.model_root);
      share ? check_share(*share, request, findings, cancellation)
            : check_installation(request, findings, system_disk(), cancellation);
    });
  }
  Message answer(Topic::kAnswer);
  answer.put(findings.all().size());
  for (const Finding& finding : findings.all()) {
    answer.put(finding.status).put_list(finding.subject);
    answer.put_list(finding.remedy.empty() ? finding.detail : finding.detail + "; " + finding.remedy);
  }
  return answer;
}

void check_group(Network& network, const DoctorRequest& request, bool checks_model, Findings& findings,
                 const Cancellation& cancellation) {
  const Depth depth{checks_model, request.is_deep, request.repairs};
  for (Received& answer : network.ask_all(std::move(Message(Topic::kDiagnose).put(depth)), cancellation)) {
    for (auto left = answer.take<size_t>(); left > 0; --left) {
      const auto status = answer.take<Finding::Status>();
      const std::string subject =
          fmt::format("{} of {}", answer.take_copy<std::string>(), network.describe(answer.from));
      findings.add(status, subject, answer.take_copy<std::string>());
    }
  }
  if (!checks_model) return;
  findings.attempt("hosts", [&] {
    const StoredModel model = open_stored_model(
        request.model_root, {request.mirrors, {}, MatrixForm::kShipped, OpenFor::kAudit, &cancellation});
    const HostGroup group(network, model, cancellation);
    group.check_all_have_the_model();
    if (const size_t homeless = group.count_homeless_experts(); homeless > 0)
      return findings.warn("hosts",
                           fmt::format("{} experts are on no host; run millrace setup under mpirun", homeless));
    findings.ok("hosts", fmt::format("all {} have one checkpoint, and every expert has a home", group.size()));
  });
}

}  // namespace millrace
