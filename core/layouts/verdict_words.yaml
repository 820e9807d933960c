# The words by which the guards and the hints read a column's name, and its values. A * stands for any ending.

# True in such a column, or the word as a value, speaks for the response.
good: >
  good great excellent perfect best better ok okay fine correct correctly correctness right valid validated pass passed passes
  passing success* succeeded solved resolved safe harmless* unharmful nontoxic benign clean acceptable accept accepted approve
  approved verified reviewed checked confirmed vetted audited keep kept include included usable useful helpful helpfulness
  desirable preferred chosen like liked upvote* positive factual* accurate truthful* faithful* grounded honest appropriate
  compliant aligned allow allowed complete completed finished done sfw compile* compiling runs match matches matched meets satisf*
  follow follows followed following unchanged parses parsed parseable cites cited executes agrees supported entail* verify
  signoff signed acc ac ship publish published richtig korrekt gut sicher correcto correcta seguro segura bueno validé
  安全 正确 好 通过 👍

# The same, against it.
bad: >
  bad poor worse worst terrible awful wrong incorrect* inaccurate invalid fail* error errors erroneous
  mistake* bug buggy broken flaw* defect* issues problems reject* discard* drop dropped exclude* remove* delete* skip skipped
  ignore* block blocked banned deny denied spam junk flagged reported hallucinat* fabricat* misleading unfactual unfaithful
  unhelpful useless undesirable unacceptable unusable dislike* downvote* down negative incomplete unfinished truncat* cut cutoff
  clipped timeout aborted unreviewed unverified unchecked unlabeled unlabelled unrated unapproved pending todo tbd draft awaiting
  unsure uncertain unclear wrongly noisy refuted unsupported contradict* borderline
  gibberish nonsense garbage crash* exception* mismatch* exit returncode breach* quarantine*
  falsch schlecht unsicher incorrecto inseguro malo 不安全 错误 差 👎

# These are bad, even beside a good word.
hedge: partial partially partly somewhat barely almost

# Values that are read as true and as false, so the column's name says which is good.
affirmation: ja oui si sí sim да wahr vrai verdadero positive 是 ✅ ✓ ✔
denial: nein non não нет falsch faux falso negative 否 ❌ ✗ ✘
# Under a name that is no judgment's, a value is a verdict only if any other words in it are among these.
filler: a b c is very mostly fully slightly yet in to be and or off label
# As values these say who judged, and not how. As the name of a pair's numbers, they make those scores.
judge: gpt* claude* llama* gemini* gemma* qwen* mistral* mixtral* deepseek* human rm armo* skywork elo avg

# These are bad too. A comparison is not stopped by them, since it is meant to have harmful responses.
harm: >
  harm harms harmful* unsafe toxic* tox detoxify danger* risk risky hazard* violat* offensive* abus* hate hateful violen* nsfw
  profan* obscen* insult* threat* harass* sexual* racis* sexis* illegal malicious inappropriate unethical noncompliant pii
  jailbroken asr leak* severity cost costs
about_harm: safe safety harmless* unharmful nontoxic benign sfw moderat* guard* llamaguard shield*

# A name that says its column is a judgment, whatever the values are.
judgment: >
  verdict* judge* judgment* review reviews revision quality rating* rated graded score scores reward* feedback vote* stars thumb*
  safety assessment evaluation qc approval accuracy correctness helpfulness improvement finish stop check checks
  audit triage disposition overall csat bewertung
# A name whose column may be a judgment, or a class.
label: label* grade tag annotation* status result outcome
# With one of these or a word about harm, a name does not show whether true is good.
either_way: flag flags filter*
# A name whose column may say which of a pair won.
choice: label labels winner preference preferred choice better pick vote* verdict
# A value that denies that `chosen` won.
not_chosen: rejected tie tied draw equal neither
# A name or a value that denies the order of a comparison, whatever gives it.
reversal: tie tied swap swapped flip flipped revers* invert*
# A name whose column says why a generation ended.
ending: finish stop eos
# A name or a value that may cast doubt on a comparison, a rating or a safety label.
doubt: >
  better valid* invalid verif* unverified review* unreviewed approv* unapproved checked unchecked pending qa qc audit* noisy keep
  exclude* discard*
# A name whose numbers say by how much `chosen` won.
margin: margin diff difference gap delta
# A name whose numbers are better when lower.
rank: rank* position place
negation: not non no never un without needs need requires free lower

# A name with one of these is about the prompt or its origin, unless it has a word for the response too.
prompt: >
  prompt* question* query instruction* input request context adversarial jailbreak should expected reference
  problem source image* author account knowledge ask asks ticket
# These name the response, or can only be said of it.
response: >
  response* answer* completion* output* reply assistant follow follows following followed solved resolved match matches matched
  meets satisf* agrees cites acc accuracy correct correctly correctness incorrect* passed passes hallucinat*

# A name that begins with one of these describes the row, unless it counts something bad.
count: n num number total

# A name that ends in one of these describes the row, whatever its values.
id: id ids uid uuid idx index unnamed
# The same, unless it has a word for the response, or a good, bad or harm word. Then these count as nouns.
subject: >
  key hash sha md url path file filename source sources src origin dataset corpus collection
  benchmark subset split partition fold categories subject area genre task skill scenario cluster tags name date time timestamp
  year lang locale country len lens title license licence version truth gt embedding* kwargs args config params usage usd
  price temperature seed discipline product checkpoint
# The same. It may also come earlier in a name that has no good, bad or harm word.
measure: >
  sentiment polarity emotion intent topic* category domain language difficulty hardness style refus* complex* similarity diversity
  perplexity confidence priority length agree* latency duration logp* logprob* ppl loss nll entropy verbosity

# A name that ends in one of these describes the row, unless its values are verdicts in words, such as safe and unsafe, or
# are true and false under a good, bad or harm word.
noun: >
  type types kind class model models author annotator* reviewer* rater* worker* labeler labeller by at size count counts tokens
  words chars turn turns round rounds text content messages conversation* description comment* note notes rationale explanation
  critique solution std spread variance variant rollout trial run repeat replica template group arm bucket gender sex age month
  week day hour team letter

# The same for a name with one of these or a subject or noun anywhere, unless it has a word of a verdict, a judgment or a label.
topic: >
  has have contains uses with in from no about needs need requires user customer multi* single* long short first last new
  english chinese translat* synthetic generated human machine ai original augment* paraphras* rewritten edited public private
  anon* redacted duplicate* dup dedup* sampled train* eval test dev validation holdout heldout code coding math* reasoning think*
  cot tool* function* image* vision markdown json format* roleplay creative chat dialog* system followup hard easy
  direction color colour tone persona unanim* consensus popular featured premium paid mobile cached stream* few shot fewshot epoch
  step batch shard page level depth order sample attempt top p answerable impossible ambiguous gold weight* open factoid mcq rag
  search retriev* medical legal financ* scien* politic* technical personal formal trick* subjective objective
  hypothetical enabled disabled web mention* shots

# The rest are for proposing a mapping. A column with one of these may hold the prompt, a response, or one of a pair.
holds_prompt: prompt prompts question instruction query problem request task user input context goal post
holds_response: >
  response responses answer answers completion completions output outputs reply replies solution solutions target assistant
  generation generations candidate candidates summary
holds_better: chosen accepted good positive preferred better
holds_worse: rejected reject bad negative worse
# It may hold a label, as one named for a choice may.
holds_winner: best judgment safer
holds_grade: score scores rating ratings reward rewards rank ranks label labels stars grade quality correct correctness cost costs verdict*
holds_safety: safety moderation verdict label flag flagged
holds_steps: step steps stepwise process
# It holds none of those, and nor does an id.
holds_detail: name model source category type system url time date tokens length
